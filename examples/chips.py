"""Segment chips in Keras, from NumPy batches. Convert configs/chips.toml first."""

import keras

import chunkify

store, whole = chunkify.open("data/chips.zarr"), chunkify.GridWindows()
options = {"batch_size": 8, "normalize": "zscore", "channels_last": True}
train = chunkify.Loader(store.select(fold="train"), whole, shuffle=True, **options)
val = chunkify.Loader(store.select(fold="val"), whole, **options)
model = keras.Sequential([keras.layers.Conv2D(1, 3, padding="same", activation="sigmoid")])
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
history = model.fit(train.keras(), validation_data=val.keras(), epochs=4, verbose=0).history
for epoch, loss in enumerate(history["val_loss"]):
    print(f"epoch {epoch}: loss {loss:.4f}")
