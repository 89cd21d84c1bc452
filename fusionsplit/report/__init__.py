"""What a result folder says about itself."""
