"""How close the emulated GPU comes to published measurements."""
