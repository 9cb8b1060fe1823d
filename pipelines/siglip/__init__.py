"""What needs both of SigLIP's towers."""
