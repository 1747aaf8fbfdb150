"""Differential privacy: secret sampling, clipping for each unit, shared noise, and the account of what was spent.

A unit is what is protected as a whole: a row of the data, or all rows of one person.
"""
