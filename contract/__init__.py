"""What the server and its callers agree on: tensor names, the manifest and fingerprints."""
