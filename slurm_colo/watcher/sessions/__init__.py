"""Holds each GPU's SLOs: hears latency, asks the controller, pauses training."""
