"""The user's files as they are: models, and the samples that go with them."""
