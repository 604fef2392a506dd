"""From a file to a network's input: decoding, admission and preprocessing."""
