"""Helpers that every layer shares. They import nothing from the other layers."""
