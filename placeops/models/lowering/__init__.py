"""Lowers the operators of any format to our ops.

A reader has a `table.Table` of entries. An entry says what the format's attributes mean, and calls
a function here, which knows no format's spelling and takes any number of spatial axes.
"""
