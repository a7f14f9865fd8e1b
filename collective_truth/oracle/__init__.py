"""What is true: payloads, expected values, comparison and diagnosis. Knows no communication."""
