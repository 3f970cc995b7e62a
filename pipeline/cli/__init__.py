"""What the commands share: their flags."""
