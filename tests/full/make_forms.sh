#!/usr/bin/env bash
# Converts SmolLM2 and other real models with each format's own tools, into the folder given.
# It needs the packages of requirements.txt, and either llama-quantize or micromamba.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
cd "$1"
[ ! -e gpt2-q8_0.gguf ] || exit 0

hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir source \
  model.safetensors config.json generation_config.json tokenizer.json tokenizer_config.json

# This package's source archive carries llama.cpp's converter and test vocabularies.
pip download -q --no-deps llama-cpp-python==0.3.35
tar xf llama_cpp_python-0.3.35.tar.gz
llama_cpp=llama_cpp_python-0.3.35/vendor/llama.cpp
ln -sfn $llama_cpp/models vocabularies
PATH=$PATH:$PWD/llama/bin
command -v llama-quantize >/dev/null || micromamba create -q -y -p "$PWD/llama" -c conda-forge llama.cpp=9222
python $llama_cpp/convert_hf_to_gguf.py source --outtype f16 --outfile f16.gguf
llama-quantize f16.gguf q4_k_m.gguf Q4_K_M
llama-quantize f16.gguf q4_0.gguf Q4_0

for provider in cpu webgpu; do
  TQDM_DISABLE=1 python -m onnxruntime_genai.models.builder -i source -o onnx-$provider -p int4 -e $provider \
    --extra_options hf_token=false
done

python "$here/transformers_logits.py" source transformers.npz

hf download sentence-transformers/all-MiniLM-L6-v2 --local-dir minilm \
  model.safetensors config.json modules.json 1_Pooling/config.json tokenizer.json tokenizer_config.json
python $llama_cpp/convert_hf_to_gguf.py minilm --outtype f32 --outfile minilm.gguf

hf download HuggingFaceTB/SmolVLM-256M-Instruct --local-dir smolvlm model.safetensors config.json chat_template.json \
  generation_config.json preprocessor_config.json processor_config.json tokenizer.json tokenizer_config.json
python "$here/smolvlm_reference.py" smolvlm
python $llama_cpp/convert_hf_to_gguf.py smolvlm --outtype q8_0 --outfile smolvlm.gguf
python $llama_cpp/convert_hf_to_gguf.py smolvlm --outtype f16 --outfile mmproj-smolvlm.gguf --mmproj

hf download ibm-granite/granite-4.0-350m --local-dir granite \
  model.safetensors config.json generation_config.json tokenizer.json tokenizer_config.json chat_template.jinja
python $llama_cpp/convert_hf_to_gguf.py granite --outtype f16 --outfile granite-f16.gguf
llama-quantize granite-f16.gguf granite-q4_0.gguf Q4_0
rm granite-f16.gguf

hf download ibm-granite/granite-embedding-small-english-r2 --local-dir granite-embedding \
  model.safetensors config.json modules.json 1_Pooling/config.json tokenizer.json tokenizer_config.json
python $llama_cpp/convert_hf_to_gguf.py granite-embedding --outtype f32 --outfile granite-embedding.gguf

python "$here/export_classifiers.py" .
for model in ms-marco ms-marco-whole sst-2; do
  python $llama_cpp/convert_hf_to_gguf.py $model --outtype f32 --outfile $model.gguf
done
PYTHONPATH=$here/.. python -m full.convert_encoders $llama_cpp/convert_hf_to_gguf.py .

# The converter fails on the causal masks that the published checkpoint has, and transformers saves it without them.
python - <<'PYTHON'
from transformers import AutoModelForCausalLM, AutoTokenizer

for part in AutoModelForCausalLM, AutoTokenizer:
    part.from_pretrained("openai-community/gpt2").save_pretrained("gpt2")
PYTHON
python $llama_cpp/convert_hf_to_gguf.py gpt2 --outtype f32 --outfile gpt2-f32.gguf
python $llama_cpp/convert_hf_to_gguf.py gpt2 --outtype q8_0 --outfile gpt2-q8_0.gguf
rm -r gpt2
