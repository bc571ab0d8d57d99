"""What :func:`gornnt.patch` and :func:`gornnt.joint_batch` know of each framework.

The framework's own training step always runs, with two replacements. Its joint returns deferred logits, which
become real if anything uses them. And the innermost function of its loss computes from those without making
them real. Importing these files imports no framework.
"""
