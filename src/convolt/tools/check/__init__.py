"""Seeded random problems, on which every route is compared with the reference."""
