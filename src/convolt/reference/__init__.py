"""Plain float64 definitions: the oracle that every algorithm is checked against."""
