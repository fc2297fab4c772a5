"""Transcribes a folder of recordings with Whisper, through a Hugging Face pipeline."""

from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import pipeline

recognise = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
for path in sorted(Path("speech").glob("*.wav")):
    rate, samples = wavfile.read(path)
    audio = resample_poly(samples / 32768, 16000, rate).astype(np.float32)
    print("text", recognise(audio, generate_kwargs={"language": "en", "num_beams": 1})["text"])
