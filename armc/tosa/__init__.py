"""The TOSA dialect: a small typed graph, its passes and its serializer. Nothing here knows of torch.

These habits of Vela 5.2 shape the code:

- It folds a PAD of code 0 into the next convolution and loses the zero point. The verifier forbids that PAD.
- It fuses an addition's rescales on the U55 only in certain forms, which `tosa/rescales.py` gives.
- It copies a tensor that is reshaped for only some of its readers, so `tosa/build.py` keeps the first reader's shape.
- It transposes the right operand of a MATMUL, unless that undoes a transpose on four axes. `ops/matmul.py` gives it
  one.
- It reads uint8 as it is only for a layer whose operand has no zero point: see `ops/unsigned_inputs.py`.
- It drops unused inputs, and the runtime binds arguments by position, so the two lists are compared.
"""
