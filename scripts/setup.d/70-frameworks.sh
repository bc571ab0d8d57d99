# The frameworks that gornnt.patch is tested with. They move versions of their own, so they have their own
# environment, which sees the base one behind it and so shares its PyTorch.
needed_by frameworks || return 0

frameworks_env() {
  local prefix="$GORNNT_TOOLS/frameworks" site='import sysconfig; print(sysconfig.get_path("purelib"))'
  python3 -m venv "$prefix"
  "$GORNNT_TOOLS/venv/bin/python" -c "$site" >"$("$prefix/bin/python" -c "$site")/base.pth"
}
once frameworks_env

python_env frameworks torch==2.11.0 torchaudio==2.11.0 transformers==5.17.0 peft==0.22.0 accelerate==1.16.0 \
  'nemo-toolkit[asr]==3.0.0' speechbrain==1.1.2 numba==0.68.1 jiwer==4.0.0 \
  asteroid-filterbanks==0.4.0 configargparse editdistance espnet-tts-frontend==0.0.4 h5py humanfriendly jamo==0.4.1 \
  kaldiio opt-einsum torch-complex typeguard==4.7.0
# ESPnet's pins clash with NeMo's, and it would compile a vocoder. From asteroid on, the above is what its ASR tasks import.
# Its collate function fails its own type check from typeguard 4.8.
python_env frameworks --no-deps espnet==202511
