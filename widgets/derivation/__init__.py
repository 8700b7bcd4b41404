"""The derivation stepper and its element and timing panels."""
