from setuptools import setup

setup(
    cffi_modules=["packaging/native.py:linux", "packaging/native.py:cgroups"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
