"""Tenants: the file that names them, and what each has used."""
