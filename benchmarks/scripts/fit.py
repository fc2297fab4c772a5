"""Trains a ResNet-18 on the handwritten digits with Lightning."""

import lightning
import torch
import torchvision
from torchvision import transforms


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torchvision.models.resnet18(num_classes=10)

    def training_step(self, batch, index):
        loss = torch.nn.functional.cross_entropy(self.model(batch[0].expand(-1, 3, -1, -1)), batch[1])
        if index % 8 == 0:
            print(f"loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


lightning.seed_everything(0)
digits = torchvision.datasets.MNIST(
    "../data", transform=transforms.Compose([transforms.Resize(64), transforms.ToTensor()])
)
loader = torch.utils.data.DataLoader(digits, batch_size=32, shuffle=True)
lightning.Trainer(max_steps=64, accelerator="cpu", enable_progress_bar=False).fit(Classifier(), loader)
