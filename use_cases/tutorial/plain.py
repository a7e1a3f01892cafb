import torch
from spirals import network, points
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, validation, model = points(6400), points(1000), network()

optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
for epoch in range(4):
    for inputs, labels in DataLoader(train, batch_size=64):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    with torch.no_grad():
        inputs, labels = validation.tensors
        print(f"Epoch {epoch + 1}/4: validation_loss {cross_entropy(model(inputs), labels):.4g}")
