"""What a load makes of tensors, for each `framework`."""
