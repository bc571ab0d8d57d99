"""Runs a setup.py that was written for `torch.utils.cpp_extension`, unedited and in a copy of its project.

`gpuext pip` and `gpuext check` run this package as a program, with a scratch folder that they delete.
"""
