# Sourced by the scripts: goes to the project's root, and defines `install`.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv}

# Make the environment, and run pip with these arguments unless that was done since they changed.
install() {
    local python=${PYTHON:-python3} stamp
    if [ ! -x "$VENV/bin/python" ]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "chunkify needs Python 3.11 or later. Name one with PYTHON=python3.11." >&2
            exit 1
        }
        "$python" -m venv "$VENV"
    fi
    stamp=$VENV/installed-$({ echo "$PWD" "$@"; cat pyproject.toml requirements/*; } | cksum | cut -d' ' -f1)
    if [ ! -e "$stamp" ]; then
        echo "Installing into $VENV. This takes a minute or two." >&2
        "$VENV/bin/python" -m pip install --quiet "$@"
        touch "$stamp"
    fi
}

install_for_development() {
    install -e '.[s3]' -r requirements/dev.txt
    install --no-deps -r requirements/nnunet.txt
    # nnU-Net's search for a trainer imports these, and they need torchvision.
    rm -rf "$VENV"/lib/python*/site-packages/nnunetv2/training/nnUNetTrainer/{primus,pretraining}
}
