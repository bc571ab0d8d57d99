"""From a recording and its text to the times and confidences of its words.

``words`` is the public face, and the only module that ``import gornnt`` loads. The others need the ``align``
extra. A recording goes through them in this order:

- ``audio`` decodes it, and ``spelling`` turns the text into the model's labels.
- ``encoder`` runs the model, through the adapters of ``models``, on overlapping pieces.
- ``aligner`` asks the core for the best path, and ``passages`` mends it where text was not said.
- ``timing``, ``silence`` and ``confidence`` describe each word from that path.
- ``formats``, ``subtitles`` and ``plot`` write the result.

``command`` is ``gornnt-align``. Its corpus mode is in ``manifest``, ``corpus`` and ``journal``.
"""
