"""Our names for element types, and those that NumPy, ml_dtypes and torch share."""

PLAIN = {
    "bool": "bool",
    "c64": "complex64",
    "c128": "complex128",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
BEYOND_NUMPY = {
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e4m3fnuz": "float8_e4m3fnuz",
    "f8_e5m2": "float8_e5m2",
    "f8_e5m2fnuz": "float8_e5m2fnuz",
    "f8_e8m0": "float8_e8m0fnu",
}
PACKED = "f4"
"""Each element of torch's float4 type packs two of ours."""
THEIRS = PLAIN | BEYOND_NUMPY | {PACKED: "float4_e2m1fn_x2"}
OURS = {theirs: ours for ours, theirs in THEIRS.items()}
