"""Feature files as their publishers' scripts write them, made without our own writers."""

import base64

import numpy as np


def made_up_image(seed, width=16):
    random = np.random.default_rng(seed)
    count = 3 + seed % 4
    return {
        "features": random.random((count, width), np.float32),
        "boxes": 400 * random.random((count, 4), np.float32),
        "scores": random.random(count, np.float32),
        "class_ids": random.integers(1600, size=count),
        "attribute_ids": random.integers(400, size=count),
        "attribute_scores": random.random(count, np.float32),
    }


def encoded(array):
    return base64.b64encode(array.tobytes()).decode()


def caffe_fields(image_id, image):
    arrays = [encoded(image["boxes"]), encoded(image["features"])]
    return [str(image_id), "640", "480", str(len(image["boxes"])), *arrays]


def lxmert_fields(image_id, image):
    labels = ("class_ids", "scores", "attribute_ids", "attribute_scores")
    arrays = [encoded(image[name]) for name in labels]
    return [str(image_id), "480", "640", *arrays, *caffe_fields(image_id, image)[3:]]


def tsv_text(images, fields=caffe_fields):
    return "".join("\t".join(fields(name, image)) + "\r\n" for name, image in images.items())


def write_tsv(path, images, fields=caffe_fields):
    path.write_bytes(tsv_text(images, fields).encode())
    return path
