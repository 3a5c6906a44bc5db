"""Checks a spec against its files, its stores and the hub. Parsing, in `tiercel.spec`, touches none of them."""
