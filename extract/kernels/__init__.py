"""Faster layers for inference. All but the int8 ones give the values of torch's plain ones."""
