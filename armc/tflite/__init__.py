"""A `_vela.tflite`: one job of the NPU, wrapped as the `ethos-u` operator of TensorFlow Lite Micro.

`job.py` holds what such a file says. `writer.py` and `reader.py` turn that into bytes and back, and `schedules.py`
turns it into a schedule and back.
"""
