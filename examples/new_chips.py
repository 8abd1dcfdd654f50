"""Map the clouds of new scenes with the Keras model and the setup that cloud_masks.py saved."""

import keras

import chunkify

model = keras.saving.load_model("models/chips/model.keras")
setup = chunkify.Setup.load("models/chips/setup.json")
scenes = chunkify.convert(
    output="data/new_chips.zarr", image="data/new_chips/{case}/{channel}.tif", like=setup
)
clouds = chunkify.predict(
    model, scenes, "data/clouds.zarr", setup=setup, classes=True, overwrite=True
)
print(chunkify.export(clouds, "data/clouds/{case}.tif", overwrite=True))
