"""InfoNCE fine-tuning: settings, batches, the loss and the loop."""
