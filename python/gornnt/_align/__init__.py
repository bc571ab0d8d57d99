"""From a recording and its text to the times and confidences of its words.

``words`` is the public face, and the only module that ``import gornnt`` loads. The others need the ``align``
extra. ``aligner`` takes a recording through them in this order:

- ``audio`` decodes it, and ``spelling`` turns the text into the model's labels.
- ``encoder`` runs the model, through the adapters of ``models``, on overlapping pieces.
- ``memory`` refuses a lattice that is too large.
- ``anchors`` ties a long text to what the model hears, or refuses it as that of another recording.
- ``path`` asks the core for the best path, and ``cells`` gives its labels' probabilities.
- ``revision`` finds the path again around errors in the text.
- ``timing``, ``silence`` and ``confidence`` describe each word from that path.
- ``formats``, ``subtitles`` and ``plot`` write the result.

``command`` is ``gornnt-align``. Its corpus mode is in ``manifest``, ``corpus`` and ``journal``.
"""
