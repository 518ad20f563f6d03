"""The XLA program around the launches. It is translated only when garbage has to be followed through it."""
