from setuptools import find_packages, setup

# The installed command reads the very files that are in recipes/.
setup(
    packages=[*find_packages(include=["keras_resnet*"]), "keras_resnet.recipes"],
    package_dir={"keras_resnet.recipes": "recipes"},
)
