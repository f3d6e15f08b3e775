"""Which job goes next, and where. It does no I/O and reads no clock.

The dispatcher and the replay both keep one `cycle.Scheduler`, and call it like this:

    actions = scheduler.schedule(snapshot, demands, meter)

`snapshot.py` says what goes in, and `actions.py` what comes out.
"""
