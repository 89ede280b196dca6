"""A folder for each method, with its record and its Lightning module.

Reading a recipe imports the record, so the record imports its networks lazily.
"""
