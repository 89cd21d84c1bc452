"""What to do with the flags of a pasted trtexec command (8.5 to 11) that fusionsplit does not have."""

from fusionsplit.errors import BadInput

#: These change the engine, so a result found without them would be about another build.
CHANGE_THE_BUILD = """
    adjustForDLA allowGPUFallback allowWeightStreaming avgTiming buildDLAStandalone calibProfile consistency
    directIO distributiveIndependence enablePluginOverride excludeLeanRuntime explicitPrecision
    hardwareCompatibilityLevel heuristic ignoreParsedPluginLibs inputIOFormats int4 l2LimitForTiling
    layerDeviceTypes layerOutputTypes layerPrecisions markDebug markUnfusedTensorsAsDebugTensors
    maxAuxStreams maxBatch maxShapesCalib maxTactics minShapesCalib minTiming optShapesCalib outputIOFormats
    pi pluginInstanceNorm precisionConstraints preview refit remoteAutoTuningConfig restricted
    runtimePlatform safe safetyPlugins setBuildRoute setPluginsToSerialize sparsity stripAllWeights
    stripWeights tilingOptimizationLevel tuneBuildRouteFile tuneBuildRoutes uint8AsymmetricQuantizationDLA
    useDLACore vc versionCompatible weightless
"""
#: These concern only how trtexec times an engine, and what it prints, caches and saves.
LEAVE_THE_BUILD = """
    accuracyAlgorithm accuracyThreshold allocationStrategy asyncFileReader atol avgRuns batch cpuOnly
    dumpKernelText dumpLayerInfo dumpOptimizationProfile dumpOutput dumpProfile dumpRawBindingsToFile
    dumpRefit duration errorOnTimingCacheMiss explicitBatch exportLayerInfo exportOutput exportProfile
    exportTimes exposeDMA idleTime includeDataTransfers infStreams iterations leanDLLPath monitorMemory
    noBuilderCache noCompilationCache noCudaGraph noDataTransfers noSpinWait nvtxMode percentile
    persistentCacheRatio profilingVerbosity rtol saveAllDebugTensors saveDebugTensors saveEngine
    separateProfileRun sleepTime streams tempdir tempfileControls threads timeDeserialize timeRefit
    timingCacheFile useCudaGraph useManagedMemory useProfile useRuntime useSpinWait verbose warmUp
    weightStreamingBudget
"""
#: Ignored too, but the user may want our flag for the same job.
IGNORED_FOR = {
    "buildOnly": "--build-only",
    "skipInference": "--build-only",
    "loadInputs": "--inputs",
    "loadRefOutputs": "--reference",
}
REFUSED = {
    **dict.fromkeys(
        CHANGE_THE_BUILD.split(),
        "It changes the build, so it cannot be ignored. Make the same setting with --config-script FILE.",
    ),
    "device": "Choose the GPU with the environment variable CUDA_VISIBLE_DEVICES.",
    "dynamicPlugins": "Load the library with --staticPlugins, or from --config-script FILE.",
    "loadEngine": "Give the ONNX model that the engine was built from.",
}


def describe_ignored(flag: str) -> str | None:
    """How to tell the user that a flag is ignored; None if trtexec has no such flag. Raises if it matters."""
    name = flag.removeprefix("--")
    if name in REFUSED:
        raise BadInput(f"trtexec's {flag} is not supported. {REFUSED[name]}")
    if name in IGNORED_FOR:
        return f"{flag} (see {IGNORED_FOR[name]})"
    return flag if name in LEAVE_THE_BUILD.split() else None
