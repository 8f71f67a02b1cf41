"""Trials of plans and of choices, for a program that meets the user's budgets."""
