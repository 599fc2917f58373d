"""Methods that change the transformer's weights: EVAR, S-VARE, UCE and third-party checkpoints."""
