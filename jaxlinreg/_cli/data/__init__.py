"""What the columns of the command's tables mean: inputs, responses, aims and candidates."""
