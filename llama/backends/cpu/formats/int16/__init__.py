"""The int16 weight format, which stores bfloat16 weights without loss as scaled integers and a few outliers."""
