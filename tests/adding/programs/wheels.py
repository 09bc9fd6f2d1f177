"""Runs in the guest, with numpy's and cryptography's wheels on the path."""

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

matrix = np.random.default_rng(1).random((40, 40))
print(np.linalg.eigvalsh(matrix @ matrix.T).round(6)[-3:], np.fft.fft(matrix[0]).round(6)[:2])
print(np.sort(matrix, axis=None)[:3], np.einsum("ij,ji", matrix, matrix).round(6))
try:
    np.linalg.inv(np.zeros((3, 3)))
except np.linalg.LinAlgError as error:
    print(error)

cipher, nonce = AESGCM(bytes(32)), bytes(12)
sealed = cipher.encrypt(nonce, b"return address" * 100, None)
print(sealed[-16:].hex(), Ed25519PrivateKey.from_private_bytes(bytes(32)).sign(sealed).hex())
try:
    cipher.decrypt(nonce, sealed[:-1], None)
except InvalidTag:
    print("refused")
