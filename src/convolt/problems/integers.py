"""Rounding sizes up."""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
