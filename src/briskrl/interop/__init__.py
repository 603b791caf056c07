"""Bridges to other libraries and their data. Import the module that you need."""
