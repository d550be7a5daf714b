"""Recurrences over tokens, which a trace records whole, at any length."""
