def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
