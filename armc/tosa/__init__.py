"""The TOSA dialect: a small typed graph, its passes and its serializer. Nothing here knows of torch."""
