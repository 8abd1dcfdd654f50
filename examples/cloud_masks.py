"""Segment chips in Keras, from NumPy batches. Convert configs/cloud_masks.toml first."""

import subprocess
import sys
from pathlib import Path

import keras

import chunkify

store, whole = chunkify.open("data/chips.zarr"), chunkify.GridWindows()
options = {"batch_size": 8, "normalize": "zscore", "channels_last": True}
train = chunkify.Loader(store.select(fold="train"), whole, shuffle=True, **options)
val = chunkify.Loader(store.select(fold="val"), whole, **options)
model = keras.Sequential([keras.layers.Conv2D(2, 3, padding="same")])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=train.ignore_index)
model.compile(keras.optimizers.Adam(0.02), loss)
history = model.fit(train.keras(), validation_data=val.keras(), epochs=4, verbose=0).history
for epoch, loss in enumerate(history["val_loss"]):
    print(f"epoch {epoch}: loss {loss:.4f}")

train.setup.save("models/chips/setup.json")
model.save("models/chips/model.keras")
subprocess.run([sys.executable, Path(__file__).with_name("new_chips.py")], check=True)
