"""What several backends share. These modules import torch, so only a trial or a deployment loads them."""
