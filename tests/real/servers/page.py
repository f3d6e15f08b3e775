"""A Gradio page, or given its URL, a visitor who prints each call's milliseconds and stays."""

import sys
import time

if sys.argv[1].startswith("http"):
    from gradio_client import Client

    client = Client(sys.argv[1], verbose=False)
    for seconds in sys.argv[2:]:
        began_s = time.monotonic()
        client.predict(float(seconds), api_name="/think")
        print(1000 * (time.monotonic() - began_s), flush=True)
    sys.stdin.read()
else:
    import gradio

    def think(seconds):
        time.sleep(seconds)
        return "done"

    with gradio.Blocks(analytics_enabled=False) as page:
        gradio.Button().click(think, gradio.Number(), gradio.Text())
        page.unload(lambda: None)  # which makes a browser keep a heartbeat open
    page.launch(server_port=int(sys.argv[1]))
