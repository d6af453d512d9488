"""Images, rendering and geometry."""

import numpy as np

from benchmarks.wide.program import but_for_near_ties, integers, program


def _image(random, side):
    return [random.uniform(0, 1, 1, 3, side, side)]


@program(_image, tiny=(9,), usual=(256,))
def median_filter(torch, image):
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1), mode="reflect")
    windows = padded.unfold(2, 3, 1).unfold(3, 3, 1)
    return windows.reshape(*image.shape, 9).median(dim=-1).values


@program(
    lambda random, side: [*_image(random, side), 0.02 * random.normal(1, side, side, 2)],
    tiny=(9,),
    usual=(384,),
    tolerance=1e-3,
)
def warp_by_flow(torch, image, flow):
    line = torch.linspace(-1, 1, image.shape[-1], dtype=image.dtype)
    ys, xs = torch.meshgrid(line, line, indexing="ij")
    grid = torch.stack([xs, ys], dim=-1) + flow
    return torch.nn.functional.grid_sample(image, grid, align_corners=True)


@program(_image, tiny=(9,), usual=(512,))
def sobel_edges(torch, image):
    grey = 0.299 * image[:, 0:1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:3]
    across = image.new_tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    filters = torch.stack([across, across.t()])[:, None]
    slopes = torch.nn.functional.conv2d(grey, filters, padding=1)
    return torch.sqrt(slopes[:, 0] ** 2 + slopes[:, 1] ** 2)


@program(_image, tiny=(9,), usual=(192,))
def bilateral_filter(torch, image):
    height, width = image.shape[-2:]
    padded = torch.nn.functional.pad(image, (2, 2, 2, 2), mode="replicate")
    total, weights = torch.zeros_like(image), torch.zeros_like(image[:, :1])
    for dy in range(5):
        for dx in range(5):
            shifted = padded[..., dy : dy + height, dx : dx + width]
            contrast = ((shifted - image) ** 2).sum(1, keepdim=True)
            weight = torch.exp(-contrast / 0.5 - ((dy - 2) ** 2 + (dx - 2) ** 2) / 8)
            total += weight * shifted
            weights += weight
    return total / weights


@program(lambda random, side: _image(random, side) + _image(random, side), tiny=(14,), usual=(256,))
def structural_similarity(torch, x, y):
    bell = torch.exp(-((torch.arange(11, dtype=x.dtype) - 5) ** 2) / 4.5)
    window = torch.outer(bell, bell).div(bell.sum() ** 2).expand(3, 1, 11, 11).contiguous()

    def blur(image):
        return torch.nn.functional.conv2d(image, window, groups=3)

    mean_x, mean_y = blur(x), blur(y)
    variances = blur(x * x) - mean_x**2 + blur(y * y) - mean_y**2
    covariance = blur(x * y) - mean_x * mean_y
    brightness = (2 * mean_x * mean_y + 1e-4) / (mean_x**2 + mean_y**2 + 1e-4)
    return 1 - brightness * (2 * covariance + 9e-4) / (variances + 9e-4)


@program(lambda random, side: [random.uniform(0, 8, side, side, 3)], tiny=(9,), usual=(640,))
def tone_mapping(torch, radiance):
    luminance = radiance @ radiance.new_tensor([0.2126, 0.7152, 0.0722])
    exposed = radiance * (0.18 / torch.log(luminance + 1e-4).mean().exp())
    linear = (exposed / (1 + exposed)).clamp(0, 1)
    return torch.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _scene(random, rays, spheres):
    ahead = np.float32([0, 0, 4])
    centres, radii = random.normal(spheres, 3) + ahead, random.uniform(0.3, 0.8, spheres)
    return [random.normal(rays, 3) + ahead, centres, radii, random.uniform(0, 1, spheres, 3)]


@program(_scene, tiny=(30, 4), usual=(40_000, 16), measures=(but_for_near_ties,), tolerance=1e-3)
def ray_casting(torch, rays, centres, radii, colours):
    rays = torch.nn.functional.normalize(rays, dim=-1)
    along = rays @ centres.t()
    discriminant = along**2 - (centres**2).sum(-1) + radii**2
    distances = torch.where(discriminant > 0, along - discriminant.clamp(min=0).sqrt(), 1e9)
    distance, nearest = distances.min(dim=1)
    normals = (rays * distance[:, None] - centres[nearest]) / radii[nearest, None]
    shade = (-normals * rays).sum(-1, keepdim=True).clamp(min=0)
    return torch.where(distance[:, None] < 1e8, colours[nearest] * shade, 0.1)


def _samples(random, rays, samples):
    depths = np.sort(random.uniform(2, 6, rays, samples))
    return [random.normal(rays, samples), random.normal(rays, samples, 3), depths]


@program(_samples, tiny=(5, 7), usual=(4096, 64))
def volume_rendering(torch, density, colours, depths):
    gaps = torch.cat([depths.diff(dim=-1), torch.full_like(depths[:, :1], 1e10)], dim=-1)
    alpha = 1 - torch.exp(-torch.relu(density) * gaps)
    clear = torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha + 1e-10], dim=-1)
    weights = alpha * torch.cumprod(clear, dim=-1)[:, :-1]
    return (weights[..., None] * torch.sigmoid(colours)).sum(-2), (weights * depths).sum(-1)


def _terrain(random, side):
    ys, xs = np.indices((side, side), np.float32)
    vertices = np.stack([xs, ys, 0.3 * random.normal(side, side)], -1).reshape(-1, 3)
    corners = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    triangles = np.array([[0, 1, side], [1, side + 1, side]])
    return [vertices, np.concatenate([corners + each for each in triangles])]


@program(_terrain, tiny=(5,), usual=(200,))
def vertex_normals(torch, vertices, faces):
    a, b, c = vertices[faces].unbind(1)
    face_normals = torch.linalg.cross(b - a, c - a)
    normals = torch.zeros_like(vertices)
    for corner in range(3):
        normals.index_add_(0, faces[:, corner], face_normals)
    return torch.nn.functional.normalize(normals, dim=1)


def _rig(random, count, bones):
    influences = [integers(random, bones, count, 4), random.uniform(0, 0.5, count, 4)]
    return [random.normal(count, 3), random.normal(bones, 3, 4), *influences]


@program(_rig, tiny=(11, 3), usual=(30_000, 50))
def skinning(torch, vertices, transforms, bones, weights):
    blended = (weights[..., None, None] * transforms[bones]).sum(1)
    homogeneous = torch.cat([vertices, torch.ones_like(vertices[:, :1])], dim=1)
    return torch.einsum("vij,vj->vi", blended, homogeneous)


def _boxes(random, *counts):
    corners = [random.uniform(0, 100, count, 2) for count in counts]
    return [np.hstack([each, each + random.uniform(5, 40, *each.shape)]) for each in corners]


@program(_boxes, tiny=(13, 5), usual=(4000, 100), measures=(but_for_near_ties,) * 2)
def box_matching(torch, anchors, truths):
    def area(boxes):
        return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])

    low = torch.maximum(anchors[:, None, :2], truths[:, :2])
    high = torch.minimum(anchors[:, None, 2:], truths[:, 2:])
    shared = (high - low).clamp(min=0).prod(-1)
    overlap, match = (shared / (area(anchors)[:, None] + area(truths) - shared)).max(dim=1)
    return overlap, torch.where(overlap > 0.5, match, -1)
