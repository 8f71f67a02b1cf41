"""Warnings, advice and explanations. None of them changes a program."""
